"""A parser for a run's report.html."""

from html.parser import HTMLParser


class ReportPage(HTMLParser):
    """`tags` holds each start tag with its attributes, and `texts` each visible text."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((run / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(text.strip())
