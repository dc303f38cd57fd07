#pragma once

// This includes the whole public interface, but for <reshard/mpi.h>.

#include <reshard/box.h>
#include <reshard/checkpoint.h>
#include <reshard/connection.h>
#include <reshard/digest.h>
#include <reshard/dtype.h>
#include <reshard/error.h>
#include <reshard/fsdp.h>
#include <reshard/layout.h>
#include <reshard/megatron.h>
#include <reshard/memory.h>
#include <reshard/options.h>
#include <reshard/process_group.h>
#include <reshard/report.h>
#include <reshard/sink.h>
#include <reshard/source.h>
#include <reshard/spec.h>
#include <reshard/staged.h>
#include <reshard/stream.h>
