#include <exception>
#include <future>
#include <thread>
#include <vector>

#include "base/fail.hpp"
#include "bootstrap/threads.hpp"

namespace ub::detail {

void run_together(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::vector<std::exception_ptr> errors(count);
  std::promise<bool> all_started;
  {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    const auto run = [&, go = all_started.get_future().share()](std::size_t index) {
      try {
        if (go.get()) work(index);
      } catch (...) {
        errors[index] = std::current_exception();
      }
    };
    try {
      for (std::size_t index = 0; index < count; ++index) threads.emplace_back(run, index);
    } catch (const std::exception& error) {
      all_started.set_value(false);
      fail(ErrorCode::system, "starting {} threads failed: {}", count, error.what());
    }
    all_started.set_value(true);
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace ub::detail
