// The layout of keys and values, and of a step's sequences within it.
//
// A cache block is block_size / 16 pages. For each key-value head, a page holds the keys of 16 tokens as
// [width][16], so that a vector spans tokens, and then their values as [16][width], so that a vector spans
// features. Each width is that size rounded up to 16. Latent pages hold only the keys. 16-bit arithmetic
// interleaves two features of a key, and two tokens of the values: see page_formats.h.

#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "calls.h"
#include "context.h"

namespace hotshoe {

constexpr int kPageTokens = 16;

// The step's new tokens that fall into one page: the unit of work.
struct Span {
  int64_t row, position, tokens;
  int64_t context;     // the length of their sequence
  int64_t first_page;  // where that sequence's pages start in StepPages::pages
};

struct StepPages {
  std::vector<Span> spans;
  std::vector<int64_t> pages;  // where each starts, in values
  int64_t longest = 0;         // context

  // Checks the layout against the tensors, since a wrong block number would write outside the cache.
  // With no cache, the sequences get consecutive pages of their own.
  StepPages(const AttentionArgs& args, int64_t page_stride) {
    const int64_t sequences = args.layout[0], table_width = args.layout[1];
    const int32_t *query_lens = args.layout + 3, *context_lens = query_lens + sequences;
    const int64_t group = args.cache_group < args.layout[2] ? args.cache_group : 0;
    const int32_t* tables = context_lens + sequences + group * sequences * table_width;
    const int64_t pages_per_block = args.block_size / kPageTokens;
    int64_t row = 0;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      const int64_t context = context_lens[sequence], first_page = pages.size();
      const int64_t start = context - query_lens[sequence];
      if (start < 0 || start >= context || (args.cache ? context > table_width * args.block_size : start != 0)) {
        throw std::out_of_range("a sequence's lengths do not agree with its blocks");
      }
      longest = std::max(longest, context);
      for (int64_t page = 0; page * kPageTokens < context; ++page) {
        if (!args.cache) {
          pages.push_back((first_page + page) * page_stride);
          continue;
        }
        const int64_t block = tables[sequence * table_width + page / pages_per_block];
        if (block < 0 || block >= args.cache_blocks) throw std::out_of_range("a block lies outside the cache");
        pages.push_back(block * args.block_stride + page % pages_per_block * page_stride);
      }
      for (int64_t position = start; position < context;) {
        const int64_t tokens = std::min(kPageTokens - position % kPageTokens, context - position);
        spans.push_back({row, position, tokens, context, first_page});
        row += tokens;
        position += tokens;
      }
    }
    if (row != args.rows) throw std::out_of_range("the sequences' lengths do not add up to the step's tokens");
  }

  // Whether no span reads a page that another writes, as a prompt's later spans and drafted tokens do.
  // A page has the same place in every sequence that shares it.
  bool spans_are_independent() const {
    for (const Span& writer : spans) {
      const int64_t page = writer.position / kPageTokens;
      for (const Span& reader : spans) {
        const bool reaches = &reader != &writer && page * kPageTokens < reader.context;
        if (reaches && pages[reader.first_page + page] == pages[writer.first_page + page]) return false;
      }
    }
    return true;
  }
};

// One head's view of one sequence.
template <typename Stored>
struct HeadPages {
  Stored* base;
  const int64_t* pages;
  int64_t width, value_width;

  Stored* keys(int64_t page) const { return base + pages[page]; }
  Stored* values(int64_t page) const { return keys(page) + width * kPageTokens; }
};

}  // namespace hotshoe
