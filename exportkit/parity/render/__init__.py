"""A Report as a table, a job summary, JUnit XML or a web page."""
