"""The papers' claims, and the rules that decide them. docs/verdicts.md states the rules in prose."""
