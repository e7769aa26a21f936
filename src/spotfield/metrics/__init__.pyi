from ._doublets import doublet_rate as doublet_rate
from ._held_out import held_out_bits as held_out_bits
from ._reassignment import reassignment_report as reassignment_report
from ._scrnaseq import compare_correlation_blocks as compare_correlation_blocks
from ._scrnaseq import compare_covariances as compare_covariances
from ._scrnaseq import compare_proportions as compare_proportions
from ._segmentation import compare_regions as compare_regions
from ._segmentation import matching_score as matching_score
