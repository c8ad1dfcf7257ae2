// Binds functions of plain types to Python with next to no template code. The conversions are
// pybind11's own, compiled once in kernelsweep_binding.cpp. Any other type fails to compile here,
// and the file is then built with pybind11 itself.
#pragma once

namespace kernelsweep {

// Keeps one type's conversion from being chosen for another.
template <class T>
struct Exactly {};

#define KERNELSWEEP_TYPES(X)                                                                  \
  X(at::Tensor) X(bool) X(int) X(unsigned) X(long) X(unsigned long) X(long long) X(float)     \
  X(double) X(std::string) X(std::optional<at::Tensor>) X(std::optional<long>)                \
  X(std::optional<double>) X(std::vector<at::Tensor>) X(std::vector<int>) X(std::vector<long>) \
  X(std::vector<float>) X(std::vector<double>)

struct Conversion {
  const char* name;
  // Returns null for an object of the wrong type. `keep` takes what the value lives in.
  void* (*from_python)(PyObject*, std::shared_ptr<void>& keep);
};

#define KERNELSWEEP_DECLARE(T)                \
  const Conversion* conversion(Exactly<T>); \
  PyObject* to_python(Exactly<T>, const T&);
KERNELSWEEP_TYPES(KERNELSWEEP_DECLARE)
KERNELSWEEP_DECLARE(at::IntArrayRef)
#undef KERNELSWEEP_DECLARE

PyObject* tuple_of(std::initializer_list<PyObject*> items);

template <class... Items>
PyObject* to_python(Exactly<std::tuple<Items...>>, const std::tuple<Items...>& tuple) {
  return std::apply([](const Items&... items) { return tuple_of({to_python(Exactly<Items>{}, items)...}); }, tuple);
}

struct Function {
  void (*address)();
  PyObject* (*call)(void (*address)(), void** arguments);
  const Conversion* const* arguments;  // ends with a null
  bool torch_errors;
};

template <class Result, class... Args>
struct Wrapped {
  Result (*function)(Args...);
};

template <class Result, class... Args>
struct Signature {
  template <size_t... I>
  static PyObject* call_with(Result (*function)(Args...), void** values, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<Result>) {
      function(static_cast<Args&&>(*static_cast<std::decay_t<Args>*>(values[I]))...);
      Py_RETURN_NONE;
    } else {
      return to_python(Exactly<std::decay_t<Result>>{},
                       function(static_cast<Args&&>(*static_cast<std::decay_t<Args>*>(values[I]))...));
    }
  }

  static PyObject* call(void (*address)(), void** values) {
    return call_with(reinterpret_cast<Result (*)(Args...)>(address), values, std::index_sequence_for<Args...>{});
  }

  static Function describe(Result (*function)(Args...), bool torch_errors) {
    static const Conversion* const arguments[] = {conversion(Exactly<std::decay_t<Args>>{})..., nullptr};
    return {reinterpret_cast<void (*)()>(function), call, arguments, torch_errors};
  }
};

struct Module {
  PyObject* object;

  void add(const char* name, Function function, const char* doc);

  template <class Result, class... Args>
  void def(const char* name, Result (*function)(Args...), const char* doc = "") {
    add(name, Signature<Result, Args...>::describe(function, false), doc);
  }

  template <class Result, class... Args>
  void def(const char* name, Wrapped<Result, Args...> wrapped, const char* doc = "") {
    add(name, Signature<Result, Args...>::describe(wrapped.function, true), doc);
  }
};

PyObject* initialize(void (*define)(Module&));

}  // namespace kernelsweep
