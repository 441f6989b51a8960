"""The Python fronts of the operators. `tilewright` exports their public names."""
