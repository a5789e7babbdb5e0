"""Data sets of clean photographs: their locations, downloads, crops and splits."""
