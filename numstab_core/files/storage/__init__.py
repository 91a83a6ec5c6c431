"""How bytes lie in a file: mapped regions, archives, slices and nested containers."""
