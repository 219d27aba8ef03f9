#include <ATen/ops/empty.h>

#include <numeric>

#include <towline/engine/vae/split_rows.hpp>
#include <towline/storage/tensor/borrow.hpp>

namespace towline::vae {
namespace {

Range overlap(Range one, Range other) {
  const int64_t start = std::max(one.start, other.start);
  return {start, std::max<int64_t>(std::min(one.end(), other.end()) - start, 0)};
}

/// Returns the whole tensor's `rows`, of a `part` that begins with its row `first`.
at::Tensor view_rows(const at::Tensor& part, int64_t first, Range rows) {
  return part.narrow(-2, rows.size == 0 ? 0 : rows.start - first, rows.size);
}

/// Returns a tensor for the `wanted` rows, in which only other ranks' rows are still to be written.
at::Tensor make_place(const SplitRows& input, Range held, Range wanted) {
  if (overlap(wanted, held) == wanted) return view_rows(input.mine, held.start, wanted);
  const bool is_inside = overlap(wanted, {0, input.bounds.back()}) == wanted;
  if (input.padded.defined() && is_inside &&
      overlap(wanted, {input.padded_start, input.padded.size(-2)}) == wanted) {
    return view_rows(input.padded, input.padded_start, wanted);
  }
  at::Tensor place = at::empty(with_rows(input.mine, wanted.size), input.mine.options(),
                               input.mine.suggest_memory_format());
  if (!is_inside) place.zero_();
  const Range own = overlap(wanted, held);
  view_rows(place, wanted.start, own).copy_(view_rows(input.mine, held.start, own));
  return place;
}

}  // namespace

std::vector<Range> bands_of(const Bounds& bounds) {
  std::vector<Range> bands;
  for (int rank = 0; rank + 1 < std::ssize(bounds); ++rank) bands.push_back(rows_of(bounds, rank));
  return bands;
}

std::vector<int64_t> with_rows(const at::Tensor& tensor, int64_t rows) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.end()[-2] = rows;
  return shape;
}

void exchange_tensors(const Group& group, const TensorsByRank& send, const TensorsByRank& receive,
                      const std::function<void()>& meanwhile) {
  // Tensors travel packed, since a halo is otherwise a piece for each channel and frame.
  std::map<int, TensorSet> sent;
  std::map<int, TensorSet> received;
  std::vector<std::pair<at::Tensor, at::Tensor>> arrivals;
  for (const auto& [rank, tensor] : send) {
    if (tensor.numel() > 0) sent[rank] = borrow(tensor.contiguous());
  }
  for (const auto& [rank, place] : receive) {
    if (place.numel() == 0) continue;
    at::Tensor packed = place;
    if (!place.is_contiguous()) {
      packed = arrivals.emplace_back(place, at::empty(place.sizes(), place.options())).second;
    }
    received[rank] = borrow(packed);
  }
  group.exchange(sent, received, meanwhile);
  for (const auto& [place, packed] : arrivals) place.copy_(packed);
}

void receive_rows(const Group& group, const SplitRows& input, const std::vector<Range>& wanted,
                  const std::function<at::Tensor(Range)>& place_for,
                  const std::function<void()>& meanwhile) {
  const Range held = rows_of(input.bounds, group.rank());
  TensorsByRank send;
  TensorsByRank receive;
  bool moves_any = false;
  for (int other = 0; other < group.size(); ++other) {
    const Range theirs = rows_of(input.bounds, other);
    moves_any |=
        overlap(wanted[other], {0, input.bounds.back()}).size > overlap(wanted[other], theirs).size;
    if (other == group.rank()) continue;
    send[other] = view_rows(input.mine, held.start, overlap(held, wanted[other]));
    if (const Range taken = overlap(theirs, wanted[group.rank()]); taken.size > 0) {
      receive[other] = place_for(taken);
    }
  }
  if (moves_any) {
    exchange_tensors(group, send, receive, meanwhile);
  } else if (meanwhile) {
    meanwhile();
  }
}

at::Tensor fetch_rows(const Group& group, const SplitRows& input,
                      const std::vector<Range>& wanted) {
  const Range mine = wanted[group.rank()];
  at::Tensor result = make_place(input, rows_of(input.bounds, group.rank()), mine);
  receive_rows(group, input, wanted,
               [&](Range rows) { return view_rows(result, mine.start, rows); });
  return result;
}

at::Tensor gather_rows(const Group& group, const SplitRows& input) {
  return fetch_rows(group, input, std::vector(group.size(), Range{0, input.bounds.back()}));
}

at::Tensor sum_over_ranks(const Group& group, const at::Tensor& term) {
  Bounds bounds(group.size() + 1);
  std::iota(bounds.begin(), bounds.end(), 0);
  // With a dtype given, autocast leaves the sum alone.
  const at::Tensor terms = gather_rows(group, {term.reshape({1, -1}), bounds});
  return terms.sum(0, /*keepdim=*/false, term.scalar_type()).view(term.sizes());
}

}  // namespace towline::vae
