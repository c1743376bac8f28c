#pragma once

// What one lane holds of a strip: its bytes, its values, and the ways between them and memory.

#include "collectives/kernel/unaligned.hpp"
#include "collectives/kernel/workers.hpp"

namespace ub::detail {

template <std::uint32_t Bytes>
struct alignas(least(Bytes, 16U)) Chunk {
  using Unit = std::conditional_t<Bytes == 2, std::uint16_t, std::uint32_t>;
  static constexpr int count = Bytes / sizeof(Unit);
  Unit units[count];
};

using Piece = Chunk<piece_bytes>;

template <class Format>
struct alignas(16) Values {
  static constexpr int count = piece_bytes / sizeof(typename Format::Bits);
  float at[count];
};

template <class Format>
UB_KERNEL Piece piece_of(typename Format::Bits element) {
  Piece piece;
  UB_UNROLL
  for (std::uint32_t& unit : piece.units) unit = element * (sizeof element == 2 ? 0x10001U : 1U);
  return piece;
}

/// Adding these changes nothing, not even the sign of a zero.
template <class Format>
UB_KERNEL Piece negative_zeros() {
  return piece_of<Format>(Format::nan + 1);
}

#ifdef __CUDACC__

template <class Unit>
UB_KERNEL Piece load_units(const std::byte* from, std::uint32_t bytes) {
  Unit units[piece_bytes / sizeof(Unit)];
  UB_UNROLL
  for (std::uint32_t i = 0; i < piece_bytes / sizeof(Unit); ++i) {
    units[i] =
        i * sizeof(Unit) < bytes ? load_uncached(reinterpret_cast<const Unit*>(from) + i) : 0;
  }
  return bits_as<Piece>(units);
}

UB_KERNEL_OUT_OF_LINE Piece load_ragged(const std::byte* from, std::uint32_t bytes) {
  if (bytes == piece_bytes && is_aligned<Cell>(from)) {
    return bits_as<Piece>(load_cell(reinterpret_cast<const Cell*>(from)));
  }
  return is_aligned<std::uint16_t>(from) ? load_units<std::uint16_t>(from, bytes)
                                         : load_units<std::uint8_t>(from, bytes);
}

UB_KERNEL_OUT_OF_LINE void store_ragged(std::byte* to, std::uint32_t bytes, Word low, Word high) {
  if (bytes == piece_bytes && is_aligned<Cell>(to)) {
    return store_global(reinterpret_cast<Cell*>(to), {low, high});
  }
  store_any(to, bytes, low);
  if (bytes > sizeof(Word)) store_any(to + sizeof(Word), bytes - sizeof(Word), high);
}

/// Gives `absent` if no byte exists, and pads a part with zeros. `IsAligned` promises an aligned
/// piece that is whole or empty.
template <bool IsAligned>
UB_KERNEL Piece load_piece(const std::byte* buffer, std::size_t at, std::uint32_t bytes,
                           Piece absent = {}) {
  if (bytes == 0) return absent;
  return IsAligned ? bits_as<Piece>(load_cell(reinterpret_cast<const Cell*>(buffer + at)))
                   : load_ragged(buffer + at, bytes);
}

#ifdef __clang__  // Its CUDA headers, with which clang-tidy parses, lack this one.
__device__ uint4 __ldca(const uint4*);  // NOLINT
#endif

/// For what every row needs, and nobody writes.
template <bool IsAligned>
UB_KERNEL Piece load_constant_piece(const std::byte* buffer, std::size_t at, std::uint32_t bytes) {
  if (bytes == 0) return {};
  return IsAligned ? bits_as<Piece>(__ldca(reinterpret_cast<const uint4*>(buffer + at)))
                   : load_ragged(buffer + at, bytes);
}

template <bool IsAligned, std::uint32_t Bytes>
UB_KERNEL void store_chunk(std::byte* buffer, std::size_t at, std::uint32_t bytes,
                           const Chunk<Bytes>& chunk) {
  if (bytes == 0) return;
  if constexpr (IsAligned) {
    using Whole =
        std::conditional_t<Bytes == 16, uint4,
                           std::conditional_t<Bytes == 8, Word, typename Chunk<Bytes>::Unit>>;
    store_global(reinterpret_cast<Whole*>(buffer + at), bits_as<Whole>(chunk));
  } else {
    Cell words{};
    memcpy(&words, &chunk, Bytes);
    store_ragged(buffer + at, bytes, words.low, words.high);
  }
}

template <class Format>
UB_KERNEL Values<Format> decode_piece(const Piece& piece) {
  Values<Format> values;
  UB_UNROLL
  for (int i = 0; i < Piece::count; ++i) {
    if constexpr (sizeof(typename Format::Bits) == 2) {
      Format::decode_pair(piece.units[i], values.at[2 * i], values.at[2 * i + 1]);
    } else {
      values.at[i] = Format::decode(piece.units[i]);
    }
  }
  return values;
}

template <class Format>
UB_KERNEL Piece encode_piece(const Values<Format>& values) {
  Piece piece;
  UB_UNROLL
  for (int i = 0; i < Piece::count; ++i) {
    if constexpr (sizeof(typename Format::Bits) == 2) {
      piece.units[i] = Format::encode_pair(values.at[2 * i], values.at[2 * i + 1]);
    } else {
      piece.units[i] = Format::encode(values.at[i]);
    }
  }
  return piece;
}

#else

template <bool IsAligned>
Piece load_piece(const std::byte* buffer, std::size_t at, std::uint32_t bytes,
                 const Piece& absent = {}) {
  if (bytes == 0) return absent;
  Piece piece;
  if (bytes == piece_bytes) {
    std::memcpy(&piece, buffer + at, piece_bytes);
  } else {
    piece = {};
    std::memcpy(&piece, buffer + at, bytes);
  }
  return piece;
}

template <bool IsAligned>
Piece load_constant_piece(const std::byte* buffer, std::size_t at, std::uint32_t bytes) {
  return load_piece<IsAligned>(buffer, at, bytes);
}

template <bool IsAligned, std::uint32_t Bytes>
void store_chunk(std::byte* buffer, std::size_t at, std::uint32_t bytes,
                 const Chunk<Bytes>& chunk) {
  if (bytes != 0) std::memcpy(buffer + at, &chunk, bytes);
}

template <class Format>
Values<Format> decode_piece(const Piece& piece) {
  typename Format::Bits elements[Values<Format>::count];
  std::memcpy(elements, &piece, piece_bytes);
  Values<Format> values;
  for (int i = 0; i < values.count; ++i) values.at[i] = Format::decode(elements[i]);
  return values;
}

template <class Format>
Piece encode_piece(const Values<Format>& values) {
  typename Format::Bits elements[Values<Format>::count];
  for (int i = 0; i < values.count; ++i) elements[i] = Format::encode(values.at[i]);
  return bits_as<Piece>(elements);
}

#endif

template <class Format>
UB_KERNEL void accumulate(Values<Format>& totals, const Piece& piece) {
  const Values<Format> values = decode_piece<Format>(piece);
  UB_UNROLL
  for (int i = 0; i < Values<Format>::count; ++i) totals.at[i] += values.at[i];
}

/// Rounds each sum to the format.
template <class Format>
UB_KERNEL Piece add_pieces(const Piece& first, const Piece& second) {
#if __CUDA_ARCH__ >= 800
  // fp32 has over twice the digits, so rounding to it on the way would change nothing.
  if constexpr (sizeof(typename Format::Bits) == 2) {
    Piece sum;
    UB_UNROLL
    for (int i = 0; i < Piece::count; ++i) {
      sum.units[i] = Format::add_pairs(first.units[i], second.units[i]);
    }
    return sum;
  }
#endif
  Values<Format> totals = decode_piece<Format>(first);
  accumulate(totals, second);
  return encode_piece(totals);
}

}  // namespace ub::detail
