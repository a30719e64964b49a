"""Conversion of frames to arrays: roles, the stored schema, validation, scaling and binning."""
