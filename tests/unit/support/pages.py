"""The text and the tags that a reader of a report gets."""

from html.parser import HTMLParser

from markdown_it import MarkdownIt


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts += [data.strip()] * (bool(data.strip()) and self.lasttag != "style")


def as_github_shows(text):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))
