"""Settings of spconv's that libraries read or assign. None changes a result here."""

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_ALLOW_TF32 = False
SPCONV_USE_DIRECT_TABLE = True
