"""What the back ends report of each op, and how it is named, lined up and measured."""
