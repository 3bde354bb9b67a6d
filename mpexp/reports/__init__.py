"""Results for people and for CI: the terminal, HTML, Markdown and JUnit XML. Imports no framework."""
