"""The models that `make` generates from the schemas."""

from leviath_persistence.models.generated import *  # noqa: F403
from leviath_persistence.models.generated import __all__ as __all__
from leviath_persistence.models.secret import Secret as Secret
