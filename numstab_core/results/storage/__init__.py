"""The bytes of a .numstab file."""
