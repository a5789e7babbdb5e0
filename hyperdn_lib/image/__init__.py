"""Images as arrays and files: conversion, axes, intensity ranges, patches, tiles, filters and quality metrics."""
