"""The operators' Python wrappers. `tilewright` exports their public names."""
