add_executable(mpi_test group_test.cpp main.cpp)
target_link_libraries(mpi_test PRIVATE emitter_tests job_tests test_harness reshard::mpi)
target_compile_options(mpi_test PRIVATE ${quick_to_compile})

set(share_the_cores --oversubscribe --bind-to none --mca mpi_yield_when_idle 1)

# mpi_run(NAME PROCESSES [OPTIONS of mpirun ...] [ENVIRONMENT ...])
function(mpi_run name processes)
  cmake_parse_arguments(PARSE_ARGV 2 run "" "" "OPTIONS;ENVIRONMENT")
  add_test(NAME mpi_${name}
    COMMAND ${MPIEXEC_EXECUTABLE} -n ${processes} ${share_the_cores} ${run_OPTIONS} $<TARGET_FILE:mpi_test> --order decl)
  set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 ${run_ENVIRONMENT})
  set_tests_properties(mpi_${name} PROPERTIES
    TIMEOUT 300 PROCESSORS ${processes} SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
endfunction()

mpi_run(2 2)
mpi_run(3_tcp 3 OPTIONS --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo)
mpi_run(4 4)
mpi_run(3_on_two_hosts 3 OPTIONS --mca pml ob1 --mca btl vader,self ENVIRONMENT RESHARD_TEST_TWO_HOSTS=1)
