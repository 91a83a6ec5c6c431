"""Runs torch modules op by op, as a GPU would."""
