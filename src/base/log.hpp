#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include <userbuffers/options.hpp>

#include "base/format.hpp"

namespace ub::detail {

/// One rank's messages to standard error, each in one write so that ranks do not interleave.
class Log {
 public:
  Log(LogLevel level, int rank) : level_(level), rank_(rank) {}

  void warn(std::string_view text) const { write(LogLevel::warnings, "warning: ", text); }
  void info(std::string_view text) const { write(LogLevel::info, "", text); }
  void call(std::string_view text) const { write(LogLevel::calls, "", text); }
  [[nodiscard]] bool tells(LogLevel level) const { return level <= level_; }

 private:
  void write(LogLevel level, std::string_view label, std::string_view text) const {
    if (!tells(level)) return;
    const std::string line = fmt::format("userbuffers[rank {}]: {}{}\n", rank_, label, text);
    static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
  }

  LogLevel level_;
  int rank_;
};

}  // namespace ub::detail
