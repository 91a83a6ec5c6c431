"""From a Run to Plotly figures. Each chart has a step that makes plain data and a step that draws it."""
