// What a report says of the other processes.

#include <thread>

#include "interface/support/deadline.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

TEST_CASE("the report names the process that the others waited for, in whichever phase") {
  const Job job{3, GENERATE(TransportChoice::shared_memory, TransportChoice::network)};
  const std::string call = GENERATE("update", "acquire", "take", "commit");
  const int slow = call == "take" || call == "update" ? 2 : static_cast<int>(call == "commit");
  CAPTURE(call);
  const Tensor a{"a", {30, 100}};
  const Tensor b{"b", {30, 100}};
  Ranks trainer;
  for (const std::int64_t first : {0, 10, 20}) {
    trainer.push_back({rows_of(a, {first, first + 10}), rows_of(b, {first, first + 10})});
  }
  const Ranks engine(3, {all_of(a, DType::f32, Delivery::tensors), all_of(b, DType::f32, Delivery::tensors)});

  std::string outcome;
  // On a busy machine another process may really be slower than a short sleep makes this one.
  for (const Seconds delay : {Seconds(0.05), Seconds(0.5), Seconds(5)}) {
    outcome = run(job, [&](const Process& process) {
      bool has_slept = false;
      const auto dawdle_in = [&](const char* now) {
        if (process.number == slow && call == now && !std::exchange(has_slept, true))
          std::this_thread::sleep_for(delay);
      };
      Fixture fixture(Side(trainer), Side(engine), process.group);
      fixture.sources[0].on_acquire = [&] { dawdle_in("acquire"); };
      fixture.sinks[0].on_take = [&](const TensorGroup&) { dawdle_in("take"); };
      fixture.sinks[0].on_commit = [&] { dawdle_in("commit"); };
      Options options = job.options();
      options.group_bytes = 1;
      Connection connection = fixture.connect(options);
      dawdle_in("update");
      const std::map<std::string, double> metrics = connection.update(1).metrics();
      const bool shows = std::min(metrics.at("lag_seconds"), metrics.at("pause_seconds")) > delay.count() / 2;
      return shows ? std::to_string(static_cast<int>(metrics.at("slowest_process"))) : "no lag or no pause";
    });
    if (outcome == std::to_string(slow)) break;
  }
  CHECK(outcome == std::to_string(slow));
}

}  // namespace
}  // namespace reshard::test
