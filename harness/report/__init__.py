"""Reports of a run: terminal, JUnit, Markdown, HTML and GitHub Actions."""
