"""The pipeline for many tokens: sort, two grouped GEMMs and a combine."""
