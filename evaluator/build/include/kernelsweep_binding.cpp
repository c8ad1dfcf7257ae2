// Compiled once for each toolchain, and linked into every extension that kernelsweep_binding.h binds.
#include <torch/extension.h>

#include "kernelsweep_binding.h"

namespace kernelsweep {
namespace {

template <class T>
void* from_python(PyObject* object, std::shared_ptr<void>& keep) {
  auto* caster = new py::detail::make_caster<T>();
  keep.reset(static_cast<void*>(caster), +[](void* kept) { delete static_cast<decltype(caster)>(kept); });
  return caster->load(object, /*convert=*/true) ? &py::detail::cast_op<T&>(*caster) : nullptr;
}

PyObject* checked(py::handle made) {
  if (!made) throw py::error_already_set();
  return made.ptr();
}

[[noreturn]] void refuse(const std::string& name, const Function& function, const py::args& given) {
  std::string message = name + "(): incompatible function arguments. The following argument types are supported:\n    1. (";
  for (size_t i = 0; function.arguments[i]; ++i) {
    message += (i ? ", arg" : "arg") + std::to_string(i) + ": " + function.arguments[i]->name;
  }
  message += ")\n\nInvoked with: ";
  for (size_t i = 0; i < given.size(); ++i) {
    message += (i ? ", " : "") + std::string(Py_TYPE(given[i].ptr())->tp_name);
  }
  throw py::type_error(message);
}

py::object call(const std::string& name, const Function& function, size_t count, const py::args& given) {
  if (given.size() != count) refuse(name, function, given);
  std::vector<std::shared_ptr<void>> kept(count);
  std::vector<void*> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = function.arguments[i]->from_python(PyTuple_GET_ITEM(given.ptr(), i), kept[i]);
    if (!values[i]) refuse(name, function, given);
  }
  auto invoke = [&] { return py::reinterpret_steal<py::object>(function.call(function.address, values.data())); };
  if (!function.torch_errors) return invoke();
  HANDLE_TH_ERRORS
  return invoke();
  END_HANDLE_TH_ERRORS_PYBIND
}

void (*define_module)(Module&);

}  // namespace

#define KERNELSWEEP_DEFINE(T)                                                                        \
  const Conversion* conversion(Exactly<T>) {                                                         \
    static const Conversion made{#T, from_python<T>};                                                \
    return &made;                                                                                    \
  }                                                                                                  \
  PyObject* to_python(Exactly<T>, const T& value) {                                                  \
    return checked(py::detail::make_caster<T>::cast(value, py::return_value_policy::move, nullptr)); \
  }
KERNELSWEEP_TYPES(KERNELSWEEP_DEFINE)
KERNELSWEEP_DEFINE(at::IntArrayRef)

PyObject* tuple_of(std::initializer_list<PyObject*> items) {
  PyObject* tuple = checked(PyTuple_New(items.size()));
  Py_ssize_t at = 0;
  for (PyObject* item : items) PyTuple_SET_ITEM(tuple, at++, item);
  return tuple;
}

void Module::add(const char* name, Function function, const char* doc) {
  size_t count = 0;
  while (function.arguments[count]) ++count;
  auto bound = [name = std::string(name), function, count](const py::args& given) {
    return call(name, function, count, given);
  };
  py::reinterpret_borrow<py::module_>(object).def(name, bound, doc);
}

}  // namespace kernelsweep

// pybind11 sets the module up as usual. Python takes its name from the import, not from here.
PYBIND11_MODULE(kernelsweep_binding, module) {
  kernelsweep::Module ours{module.ptr()};
  kernelsweep::define_module(ours);
}

PyObject* kernelsweep::initialize(void (*define)(Module&)) {
  define_module = define;
  return PyInit_kernelsweep_binding();
}
