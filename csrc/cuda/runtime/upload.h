// Small constant tables for a kernel. They are launch parameters, since a copy from pageable
// memory may wait for the stream, and a graph would read the host's memory again at each replay.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "core/launch_context.h"

namespace maxmorph {

// A member of a kernel's __grid_constant__ parameters, which may take 4 KB in all.
struct TableStorage {
  static constexpr std::size_t kInlineWords = 448;

  const std::uint64_t* device_words;  // null if the tables fit inline_words
  std::uint64_t inline_words[kInlineWords];
};

template <class T>
struct Table {
  std::size_t word_offset;

  constexpr const T* get_data(const TableStorage& storage) const {
    const std::uint64_t* words = storage.device_words ? storage.device_words : storage.inline_words;
    return reinterpret_cast<const T*>(words + word_offset);
  }
};

class TableBuilder {
 public:
  template <class T>
  Table<T> add_table(const std::vector<T>& values) {
    const std::size_t offset = words_.size(), byte_count = values.size() * sizeof(T);
    words_.resize(offset + divide_up(byte_count, sizeof words_[0]));
    if (byte_count > 0) std::memcpy(&words_[offset], values.data(), byte_count);
    return {offset};
  }

  // Tables that do not fit inline are written to device memory by launches of their own.
  void fill_storage(TableStorage& storage, const LaunchContext& context) const;

 private:
  std::vector<std::uint64_t> words_;
};

}  // namespace maxmorph
