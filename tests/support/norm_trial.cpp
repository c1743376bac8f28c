#include "support/norm_trial.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/names.hpp"
#include "collectives/rms_norm/all_reduce_rms_norm.hpp"

namespace ub::test {

NormCase NormCase::mixed(std::size_t rows, std::size_t hidden, DataType type,
                         std::uint64_t variety) {
  std::mt19937_64 random(variety);
  const auto usually = [&] { return random() % 4 != 0; };
  const auto sometimes = [&] { return random() % 2 != 0; };
  const NormCase plain{{.rows = rows,
                        .hidden = hidden,
                        .type = type,
                        .sharded_residual = sometimes(),
                        .weight_is_f32 = sometimes(),
                        .one_plus_weight = sometimes(),
                        .epsilon = sometimes() ? 1e-6F : 100},
                       sometimes(),
                       usually(),
                       usually(),
                       true,
                       variety};
  const std::vector<NormCase> choices = plain.in_every_quantization();
  NormCase one = choices[random() % choices.size()];
  one.has_output = one.form.quantization == Quantization::none || sometimes();
  return one;
}

std::vector<NormCase> NormCase::in_every_quantization() const {
  std::vector<NormCase> cases;
  const auto add = [&](Quantization quantization, std::size_t group, ScaleLayout layout = {},
                       bool power_of_two = false) {
    if (form.hidden % group != 0) return;
    RmsNormArguments& added = cases.emplace_back(*this).form;
    added.quantization = quantization;
    added.scale_layout = layout;
    added.power_of_two_scales = power_of_two;
    if ((layout == ScaleLayout::column_major || layout == ScaleLayout::packed) &&
        form.rows % 2 != 0)
      added.scale_stride = form.rows + 3;
  };
  add(Quantization::none, 1);
  add(Quantization::fp8_static, 1);
  add(Quantization::fp8_per_token, 1);
  add(Quantization::fp8_per_group, 128);
  add(Quantization::fp8_per_group, 128, ScaleLayout::column_major, true);
  add(Quantization::nvfp4, 16);
  add(Quantization::nvfp4, 16, ScaleLayout::swizzled);
  add(Quantization::mxfp8, 32);
  add(Quantization::mxfp8, 32, ScaleLayout::swizzled);
  add(Quantization::fp8_per_group, 128, ScaleLayout::packed);
  return cases;
}

NormData NormCase::data(const Rank& rank) const {
  const Message message{7 * form.hidden, form.type, ReduceOp::sum, seed};
  const auto other = [&](std::size_t count, DataType type, int which) {
    return Message{count, type, ReduceOp::sum, seed + 1'000'000}.input(which);
  };
  // With that scale, the largest values saturate and the smallest vanish.
  return {message.input(rank.index()),
          message.expected(rank.layout()),
          other(has_bias ? form.hidden : 0, form.type, 0),
          other(has_residual ? message.count : 0, form.type, 1),
          other(form.hidden, form.weight_is_f32 ? DataType::f32 : form.type, 2),
          form.quantization == Quantization::nvfp4 ? 3.7F : 0.37F};
}

std::ostream& operator<<(std::ostream& out, const NormCase& one) {
  const RmsNormArguments& form = one.form;
  return out << form.rows << " rows of " << form.hidden << ' ' << detail::name_of(form.type) << ", "
             << detail::name_of(form.quantization) << ", " << detail::name_of(form.scale_layout)
             << (form.sharded_residual ? ", sharded" : "") << ", seed " << one.seed;
}

NormPlacing NormPlacing::mixed(const Rank& rank, std::uint64_t variety, std::size_t shift) {
  std::mt19937 random(variety * 16 + rank.index());
  const auto a_quarter = [&] {
    const unsigned half = random();
    return static_cast<unsigned>(half & random());
  };
  return {variety % 3 == 0 ? 0 : a_quarter(), a_quarter(), shift, static_cast<Reuse>(random() % 3)};
}

Communicator NormAlgorithm::communicator(UserBuffersManager& manager,
                                         std::optional<detail::Sizing> sizing,
                                         CommunicatorOptions options) const {
  if (!sizing) sizing = detail::default_sizing(manager.backend(), manager.world_size());
  sizing->forced_position = position;
  options.algorithm = kind;
  return sized_communicator(manager, *sizing, options);
}

std::vector<NormAlgorithm> norm_algorithms(const Rank& rank) {
  using Fused = detail::collective::AllReduceRmsNorm;
  using All = Fused::Algorithms;
  std::vector<NormAlgorithm> all{{Algorithm::packet, All::index_of<Fused::TwoSteps>()},
                                 {Algorithm::two_shot, All::index_of<Fused::TwoShot>()}};
  if (rank.world().spans_nodes()) return all;
  all.push_back({Algorithm::packet, All::index_of<Fused::OneShot>()});
  all.push_back({Algorithm::packet, All::index_of<Fused::OneShotThenNorm>()});
  all.push_back({Algorithm::two_shot, All::index_of<Fused::TwoShotOfResidual>(), false});
  return all;
}

NormTrial::NormTrial(const Rank& rank, UserBuffersManager& manager, const NormCase& one,
                     const NormPlacing& placing, std::optional<NormData> data)
    : rank_(&rank),
      manager_(&manager),
      case_(one),
      data_(data ? std::move(*data) : one.data(rank)) {
  const RmsNormArguments& form = one.form;
  const std::size_t elements =
      form.quantization == Quantization::none ? 0 : form.rows * form.hidden;
  const std::array<std::size_t, total - output> output_sizes{
      one.has_output ? form.rows * row_bytes() : 0,
      one.has_residual_out ? held_rows(data_.sum).size() : 0,
      form.quantization == Quantization::nvfp4 ? elements / 2 : elements,
      scales_size_in_bytes(form)};
  for (int name = 0; name < total; ++name) {
    const std::size_t bytes = name < output ? operand(name).size() : output_sizes[name - output];
    const bool is_crosswise = placing.reuse == NormPlacing::Reuse::crosswise;
    const int reused = (name == output) != is_crosswise ? input : residual;
    if (placing.reuse != NormPlacing::Reuse::none && (name == output || name == residual_out) &&
        buffers_[reused].size() == bytes) {
      buffers_.push_back(buffers_[reused]);
      continue;
    }
    const bool is_shifted = (placing.shifted >> name & 1) != 0 && name != global_scale;
    buffers_.emplace_back(rank, manager, bytes, (placing.outside >> name & 1) != 0,
                          is_shifted ? placing.shift : 0);
  }
  load();
}

Bytes NormTrial::all_rows(const Bytes& distinct) const {
  const std::size_t distinct_rows = data_.sum.size() / row_bytes();
  const std::size_t each = distinct.size() / distinct_rows;
  Bytes rotated = distinct;
  const auto skipped = static_cast<std::ptrdiff_t>(first_distinct_ % distinct_rows * each);
  std::ranges::rotate(rotated, rotated.begin() + skipped);
  return repeat(rotated, each * case_.form.rows);
}

Bytes NormTrial::held_rows(const Bytes& distinct) const {
  Bytes all = all_rows(distinct);
  if (!case_.form.sharded_residual || all.empty()) return all;
  std::vector<std::size_t> counts(rank_->size());
  for (std::size_t row = 0; row < case_.form.rows; ++row) ++counts[row % counts.size()];
  const std::size_t first =
      std::accumulate(counts.begin(), counts.begin() + rank_->index(), std::size_t{0});
  return slice(all, first * row_bytes(), counts[rank_->index()] * row_bytes());
}

Bytes NormTrial::operand(int name) const {
  if (name == input) return all_rows(data_.input);
  if (name == residual) return held_rows(data_.residual);
  if (name != global_scale) return name == bias ? data_.bias : data_.weight;
  const Quantization quantization = case_.form.quantization;
  if (quantization != Quantization::fp8_static && quantization != Quantization::nvfp4) return {};
  return encoded(DataType::f32, {data_.global_scale});
}

RmsNormArguments NormTrial::arguments() const {
  const auto pointer = [&](Name name) -> void* {
    return buffers_[name].size() == 0 ? nullptr : buffers_[name].data();
  };
  RmsNormArguments arguments = case_.form;
  arguments.input = pointer(input);
  arguments.bias = pointer(bias);
  arguments.residual = pointer(residual);
  arguments.residual_out = pointer(residual_out);
  arguments.weight = pointer(weight);
  arguments.output = pointer(output);
  arguments.quantized = pointer(quantized);
  arguments.global_scale = static_cast<const float*>(pointer(global_scale));
  arguments.scales = pointer(scales);
  return arguments;
}

testing::AssertionResult NormTrial::learn(Communicator& comm) {
  const RmsNormArguments& form = case_.form;
  NormCase plain{{.rows = data_.sum.size() / row_bytes(),
                  .hidden = form.hidden,
                  .type = form.type,
                  .weight_is_f32 = form.weight_is_f32,
                  .one_plus_weight = form.one_plus_weight,
                  .epsilon = form.epsilon}};
  plain.has_residual_out = false;
  const NormTrial trial(*rank_, *manager_, plain, {}, data_);
  trial.enqueue(comm);
  comm.synchronize(rank_->stream());
  normed_ = trial.buffers_[output].contents();
  return is_norm_of(form, data_, normed_) << "; " << testing::PrintToString(case_);
}

void NormTrial::load() const {
  for (int name = output; name < total; ++name) buffers_[name].clear();
  for (int name = 0; name < output; ++name) buffers_[name].load(operand(name));
}

void NormTrial::load_other_rows() {
  ++first_distinct_;
  load();
}

void NormTrial::set_global_scale(float scale) {
  data_.global_scale = scale;
  load();
}

void NormTrial::enqueue(Communicator& comm, int stream_number) const {
  comm.all_reduce_rms_norm(arguments(), rank_->stream(stream_number));
}

testing::AssertionResult NormTrial::holds(const std::vector<Bytes>& outputs) const {
  constexpr std::array names{"input",  "residual",     "bias",      "weight", "global scale",
                             "output", "new residual", "quantized", "scales"};
  for (int name = 0; name < total; ++name) {
    const Guarded& buffer = buffers_[name];
    const bool is_replaced = name < output && (buffer.data() == buffers_[output].data() ||
                                               buffer.data() == buffers_[residual_out].data());
    if (is_replaced || buffer.size() == 0) continue;
    if (auto result = buffer.holds(name < output ? operand(name) : outputs[name - output]);
        !result) {
      return result << " in the " << names[name] << "; " << testing::PrintToString(case_);
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult NormTrial::verify() const {
  const Quantized narrow = quantize(case_.form, data_.global_scale, normed_);
  return holds({all_rows(normed_), held_rows(new_residual(case_.form, data_)),
                all_rows(narrow.codes),
                lay_out(case_.form, all_rows(narrow.scales), Guarded::filler)});
}

testing::AssertionResult NormTrial::run(Communicator& comm) {
  if (normed_.empty()) {
    if (auto result = learn(comm); !result) ADD_FAILURE() << result.message();
  }
  load();
  enqueue(comm);
  comm.synchronize(rank_->stream());
  return verify();
}

testing::AssertionResult NormTrial::outputs_are_nan() const {
  const RmsNormArguments& form = case_.form;
  constexpr std::byte narrow_nan{0x7f};
  const bool is_fp4 = form.quantization == Quantization::nvfp4;
  const bool has_bytes = is_fp4 || has_e8m0_scales(form);
  const Bytes byte_scales(form.rows * form.hidden / group_of(form),
                          is_fp4 ? narrow_nan : std::byte{0xff});
  return holds({nans(form.type, buffers_[output].size()),
                nans(form.type, buffers_[residual_out].size()),
                Bytes(buffers_[quantized].size(), narrow_nan),
                has_bytes ? lay_out(form, byte_scales, Guarded::filler)
                          : nans(DataType::f32, buffers_[scales].size())});
}

}  // namespace ub::test
