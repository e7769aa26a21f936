"""The HTML report and its explorer.

`samples` finds what belongs to each sample, and `survey` reads it once. From that `layers` packs the map's data,
`classes` describes the types and domains, and `doubts` says what to check. `page` fills the `templates`, whose scripts
draw the map in Leaflet.
"""
