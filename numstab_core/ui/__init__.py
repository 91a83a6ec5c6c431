"""What the pages share: the shell, the sidebar, and the state, forms and views of a tab."""
