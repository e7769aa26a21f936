from ._check import check_segmentation as check_segmentation
from ._counts import count_transcripts as count_transcripts
from ._field import density as density
from ._field import vector_field as vector_field
from ._maxima import local_maxima as local_maxima
from ._normalize import normalize as normalize
from ._split import split_samples as split_samples
