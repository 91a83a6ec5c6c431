"""Numbers as text, from a spreadsheet, pandas or `np.savetxt`."""
