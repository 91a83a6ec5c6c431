"""Everything behind an "example" button. Each is computed by the real code, and works offline."""
