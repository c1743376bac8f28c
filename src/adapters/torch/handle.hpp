#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "adapters/torch/group.hpp"
#include "adapters/torch/interpreter.hpp"
#include "base/fork.hpp"

namespace ub::pytorch {

/// The members' names, and values that are spelt as in the environment variables.
using OptionTexts = std::map<std::string, std::string>;

/// Python's hold on a group. The registry owns that, so it ends with `close` whoever holds this.
/// Every method needs the GIL.
class Handle {
 public:
  /// Makes a manager and its group. `alarm` is an eventfd that is signalled when the group fails,
  /// or -1. Under `is_fatal`, a kernel that fails traps, and the process ends.
  Handle(GroupName name, const pybind11::object& bootstrap, const OptionTexts& options, int alarm,
         bool is_fatal);
  /// The same for a newcomer. C and C++ do not see it as the process-wide manager.
  Handle(GroupName name, const pybind11::bytes& blueprint, const OptionTexts& options, int alarm,
         bool is_fatal);

  /// These two make a sub-group, as the methods of Communicator with their names do. Its failure
  /// fails the manager's group too, so it needs no alarm of its own.
  [[nodiscard]] std::unique_ptr<Handle> split(const std::string& name, int color, int key,
                                              const OptionTexts& options) const;
  [[nodiscard]] std::unique_ptr<Handle> of_ranks(const std::string& name,
                                                 const std::vector<int>& ranks,
                                                 const OptionTexts& options,
                                                 bool buffer_sends) const;

  /// UserBuffersManager::recover. If it succeeds, `bootstrap` replaces the one that this holds.
  void recover(const pybind11::object& bootstrap, std::optional<std::chrono::milliseconds> timeout);

  /// Throws in a forked child.
  void check_process() const { birth_.check(); }
  /// Also throws once it is closed.
  [[nodiscard]] std::shared_ptr<Group> get() const;

  /// It reaches a call that is still waiting after `close`.
  void abort(const std::string& reason) const;
  void close();

 private:
  Handle(const Handle& parent, const std::string& name, Communicator communicator);

  [[nodiscard]] CommunicatorOptions options_of_sub_group(const OptionTexts& texts) const;

  detail::Birth birth_;
  GroupName name_;
  bool is_fatal_;
  bool is_sub_group_ = false;
  bool is_open_ = true;
  std::optional<PythonBootstrap> bootstrap_;  ///< Of a manager that has met its peers.
  std::weak_ptr<Group> group_;
};

}  // namespace ub::pytorch
