"""Arrays and tables as NumPy and Arrow write them."""
