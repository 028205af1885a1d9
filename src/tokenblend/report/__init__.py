"""report.html: one offline page about a version."""
