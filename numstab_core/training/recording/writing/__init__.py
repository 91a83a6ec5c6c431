"""Writes a recording's file, or continues one."""
