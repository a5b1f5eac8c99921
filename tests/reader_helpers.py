"""Functions that the tests of dataset readers share."""


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_text_files(root, texts_by_name):
    for name, text in texts_by_name.items():
        write_text(root / name, text)
