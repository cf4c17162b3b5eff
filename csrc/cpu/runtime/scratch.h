// Working memory that a thread keeps between calls, so that small calls pay no page faults.
#pragma once

#include <cstddef>

#include "core/view.h"

namespace maxmorph {

// Uninitialised and aligned to a cache line. The destructor returns it to its thread's cache.
class Scratch {
 public:
  explicit Scratch(Size bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Initialises the calling thread's cache.
  static void prepare_thread();

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  Size capacity_;
};

}  // namespace maxmorph
