"""Strict JSON on standard output."""

import json
import sys


def print_json(document: object) -> None:
    # Indenting turns off the C encoder, so it is for eyes only.
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(document, allow_nan=False, indent=indent))
