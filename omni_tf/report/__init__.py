"""Results for people: tables, figures, report.html and console output."""
