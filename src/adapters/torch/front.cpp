// This is on the path of every eager call. So it uses Python's C interface, and calls only
// PyTorch's native functions. It leaves the rare cases to the class _Rules of _front.py.

#include "adapters/torch/front.hpp"

#include <pybind11/stl.h>

#include <exception>
#include <utility>
#include <vector>

#include "adapters/torch/refusals.hpp"
#include "adapters/torch/stable.hpp"

namespace py = pybind11;

namespace ub::pytorch {
namespace {

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

/// Dynamo compiles the Python frames that a compiled function calls after a graph break. It would
/// lose what ours tell autograd.
py::object call_untraced(const py::object& function, const py::args& arguments) {
  const py::object set_hook = py::module_::import("torch")
                                  .attr("_C")
                                  .attr("_dynamo")
                                  .attr("eval_frame")
                                  .attr("set_eval_frame");
  const py::object hook = set_hook(py::none());
  PyObject* result = PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  {
    const py::error_scope kept;
    set_hook(hook);
  }
  return checked(result);
}

class Front {
 public:
  Front(py::object function, py::object rules)
      : function_(std::move(function)),
        rules_(std::move(rules)),
        outputs_(rules_.attr("outputs").cast<std::vector<Output>>()),
        takes_lists_(rules_.attr("takes_lists").cast<bool>()),
        hook_holder_(rules_.attr("hook_holder")) {}

  /// `keywords` may be null.
  py::object operator()(PyObject* arguments, PyObject* keywords) const {
    begin_collective();
    try {
      if (PyLong_AsLong(PyDict_GetItem(forward_ad_.ptr(), current_level_.ptr())) >= 0) {
        apply_rule("refuse_tangents", arguments, keywords);
      }
      const bool hides = !outputs_.empty() && announce_overwriting(arguments, keywords);
      if (hides) aoti_torch_grad_mode_set_enabled(false);
      PyObject* returned = PyObject_Call(function_.ptr(), arguments, keywords);
      if (hides) aoti_torch_grad_mode_set_enabled(true);
      py::object result = checked(returned);
      if (result.is_none() || !aoti_torch_grad_mode_is_enabled()) return result;
      return without_backward(std::move(result), arguments, keywords);
    } catch (const py::error_already_set& error) {
      apply_rule("count_refusal", arguments, keywords, error.value());
      throw;
    }
  }

 private:
  /// The position and the name of an argument that the operator overwrites.
  using Output = std::pair<Py_ssize_t, py::str>;

  template <class... More>
  py::object apply_rule(const char* name, py::handle arguments, py::handle keywords,
                        const More&... more) const {
    return call_untraced(
        rules_.attr(name),
        py::make_tuple(arguments,
                       keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict(),
                       more...));
  }

  [[nodiscard]] bool is_tensor(PyObject* object) const {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
  }

  /// Adds the object if it is a tensor, or else the tensors in up to `Depth` lists or tuples.
  template <int Depth = 2>
  void collect_tensors(py::handle object, py::list& tensors) const {
    if (is_tensor(object.ptr())) tensors.append(object);
    if constexpr (Depth > 0) {
      if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) return;
      for (const py::handle item : object) collect_tensors<Depth - 1>(item, tensors);
    }
  }

  bool any_requires_grad(PyObject* arguments, PyObject* keywords) const {
    if (!takes_lists_) {
      return checked(PyObject_Call(any_requires_grad_.ptr(), arguments, keywords)).cast<bool>();
    }
    py::list tensors;  // PyTorch's function looks into lists, but not into tuples.
    collect_tensors(arguments, tensors);
    if (keywords != nullptr) collect_tensors(checked(PyDict_Values(keywords)), tensors);
    return any_requires_grad_(tensors).cast<bool>();
  }

  /// Gives whether autograd knows all by now, and must not see the call itself.
  bool announce_overwriting(PyObject* arguments, PyObject* keywords) const {
    const bool hides =
        aoti_torch_grad_mode_is_enabled() && any_requires_grad(arguments, keywords) &&
        apply_rule("forbid_backward_through_outputs", arguments, keywords).cast<bool>();
    py::list tensors;
    for (const auto& [position, name] : outputs_) {
      PyObject* output = nullptr;
      if (position < PyTuple_Size(arguments)) {
        output = PyTuple_GetItem(arguments, position);
      } else if (keywords != nullptr) {
        output = PyDict_GetItem(keywords, name.ptr());
      }
      if (output != nullptr) collect_tensors(output, tensors);
    }
    checked(PyObject_CallOneArg(increment_version_.ptr(), tensors.ptr()));
    return hides;
  }

  /// Where an input requires grad, PyTorch has given all floating-point results one node, which
  /// drops gradients.
  py::object without_backward(py::object result, PyObject* arguments, PyObject* keywords) const {
    py::list tensors;  // A proxy of torch.fx has none.
    collect_tensors(result, tensors);
    for (const py::handle tensor : tensors) {
      const py::object node = py::getattr(tensor, grad_fn_, py::none());
      if (node.is_none()) continue;
      if (!py::type::handle_of(tensor).is(tensor_type_)) {
        return apply_rule("forbid_backward_through_results", arguments, keywords, result);
      }
      checked(PyObject_CallMethodOneArg(node.ptr(), add_hooks_.ptr(), hook_holder_.ptr()));
      break;
    }
    return result;
  }

  py::object function_;
  py::object rules_;
  std::vector<Output> outputs_;
  bool takes_lists_;
  py::object hook_holder_;
  py::object torch_ = py::module_::import("torch");
  py::object tensor_type_ = torch_.attr("Tensor");
  py::object any_requires_grad_ = torch_.attr("_C").attr("_any_requires_grad");
  py::object increment_version_ = torch_.attr("_C").attr("_increment_version");
  py::object forward_ad_ = torch_.attr("autograd").attr("forward_ad").attr("__dict__");
  py::object current_level_ = interned("_current_level");
  py::object grad_fn_ = interned("grad_fn");
  py::object add_hooks_ = interned("_register_hook_dict");
};

PyObject* call_front(PyObject* capsule, PyObject* arguments, PyObject* keywords) {
  const auto& front = *static_cast<const Front*>(PyCapsule_GetPointer(capsule, nullptr));
  try {
    return front(arguments, keywords).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    py::set_error(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

py::object make_front(py::object function, py::object rules) {
  static PyMethodDef method{"operator",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_front)),
                            METH_VARARGS | METH_KEYWORDS, nullptr};
  const py::capsule front(new Front(std::move(function), std::move(rules)),
                          [](void* pointer) { delete static_cast<Front*>(pointer); });
  return checked(PyCFunction_New(&method, front.ptr()));
}

}  // namespace

void bind_front(py::module_& module) {
  module.def("begin_collective", begin_collective);
  module.def("count_refusal", count_refusal, py::call_guard<py::gil_scoped_release>());
  module.def("call_untraced", call_untraced);
  module.def("make_front", make_front);
}

}  // namespace ub::pytorch
