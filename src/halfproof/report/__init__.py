"""results.json to tables, for the terminal and Markdown. No torch."""
