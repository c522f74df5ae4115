"""Who is still there, who waits for whom, and the reports when that goes wrong."""
