from ._cells import read_cells as read_cells
from ._export import export_cell_groups as export_cell_groups
from ._export import export_geojson as export_geojson
from ._export import export_h5ad as export_h5ad
from ._mesh import export_ply as export_ply
from ._read import read_transcripts as read_transcripts
from ._save import save as save
from ._signatures import read_signatures as read_signatures
