"""RecTools' SASRec and BERT4Rec, trained on the fused ops. Only the import changes.

    from bipcl_kernels.integrations.rectools import SASRecModel

The constructors, the weights and the saved files are RecTools' own. The models only bring another Lightning module.
"""

import pickle
from functools import partialmethod
from typing import Any, ClassVar, Self

from rectools import models as stock
from rectools.models.nn.transformers.base import TransformerModelBase
from rectools.models.nn.transformers.lightning import TransformerLightningModule

from .lightning import FusedLightningModule

__all__ = ["BERT4RecModel", "SASRecModel"]


class _SavedAsStock(TransformerModelBase):
    """RecTools loads a file only into the class that it names. Ours therefore name the stock class, and accept it."""

    stock_type: ClassVar[Any]

    @classmethod
    def from_config(cls, config: Any) -> Self:
        config = cls.config_class.model_validate(config).model_copy()
        if config.cls is cls.stock_type:
            config.cls = cls
        if config.lightning_module_type is TransformerLightningModule:
            config.lightning_module_type = FusedLightningModule
        return super().from_config(config)

    @classmethod
    def loads(cls, data: bytes) -> Self:
        loaded = pickle.loads(data)
        if type(loaded) not in (cls, cls.stock_type):
            raise TypeError(f"Loaded object is a `{type(loaded).__name__}`, and not a `{cls.__name__}`")
        model = cls.__new__(cls)
        model.__setstate__(loaded.__getstate__())
        return model

    def dumps(self) -> bytes:
        return super().dumps() if self._is_users_subclass() else self._as_stock().dumps()

    def _init_lightning_model(self, *args: Any, model_config: dict[str, Any], **kwargs: Any) -> None:
        """Lightning's checkpoints hold this config."""
        if not self._is_users_subclass():
            model_config = self._as_stock().get_config(simple_types=True)
        super()._init_lightning_model(*args, model_config=model_config, **kwargs)

    def _is_users_subclass(self) -> bool:
        return self.stock_type not in type(self).__bases__

    def _as_stock(self) -> Any:
        """A stock model that shares all of this one's parts."""
        twin = self.stock_type.__new__(self.stock_type)
        vars(twin).update(vars(self))
        if twin.lightning_module_type is FusedLightningModule:
            twin.lightning_module_type = TransformerLightningModule
        return twin


class SASRecModel(_SavedAsStock, stock.SASRecModel):
    """`rectools.models.SASRecModel`, without its work on padding and without its stored logits."""

    stock_type = stock.SASRecModel
    __init__ = partialmethod(stock_type.__init__, lightning_module_type=FusedLightningModule)


class BERT4RecModel(_SavedAsStock, stock.BERT4RecModel):
    """`rectools.models.BERT4RecModel`, without its work on padding and without its stored logits."""

    stock_type = stock.BERT4RecModel
    __init__ = partialmethod(stock_type.__init__, lightning_module_type=FusedLightningModule)
