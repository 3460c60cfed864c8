"""The public functions: shape and type rules, validation, and dispatch to a backend."""

from ..tensor import Tensor
from . import cast, matmul, operators, storage, views

_METHODS = {
    "numpy": cast.numpy,
    "astype": cast.astype,
    "codes": storage.codes,
    "tobytes": storage.tobytes,
    "to": storage.to,
    "__reduce__": storage.pickled,
    "reshape": views.reshape,
    "transpose": views.transpose,
    "T": property(views.transposed),
    "__getitem__": views.index,
    "__setitem__": cast.assign,
    "__matmul__": matmul.matmul,
    "__rmatmul__": matmul.reflected,
}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
operators.attach()
