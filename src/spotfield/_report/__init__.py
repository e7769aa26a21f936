"""The HTML report, built on the public calls alone: `_sections` gathers what it says, and `_page` lays it out."""
