#include "cuda/runtime/launch.h"
#include "cuda/runtime/upload.h"

namespace maxmorph {
namespace {

struct Chunk {
  std::uint64_t* destination;
  Size word_count;
  std::uint64_t words[TableStorage::kInlineWords];
};

__global__ void copy_chunk_kernel(const __grid_constant__ Chunk chunk) {
  const Size i = get_element_index();
  if (i < chunk.word_count) chunk.destination[i] = chunk.words[i];
}

}  // namespace

void TableBuilder::fill_storage(TableStorage& storage, const LaunchContext& context) const {
  storage.device_words = nullptr;
  if (words_.size() <= TableStorage::kInlineWords) {
    std::ranges::copy(words_, storage.inline_words);
    return;
  }
  auto* words = allocate_array<std::uint64_t>(words_.size(), context);
  const Split chunks{Size(words_.size()), TableStorage::kInlineWords};
  for (Size i = 0; i < chunks.count(); ++i) {
    Chunk chunk{words + chunks[i].begin, chunks[i].size(), {}};
    std::copy_n(&words_[chunks[i].begin], chunk.word_count, chunk.words);
    launch_kernel(copy_chunk_kernel, LaunchShape::make_elementwise(chunk.word_count), chunk,
                  context);
  }
  storage.device_words = words;
}

}  // namespace maxmorph
