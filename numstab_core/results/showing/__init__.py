"""What pages, reports, the command and exports show of a Run."""
