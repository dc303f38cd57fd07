reshard_test(transports THREADS
  SOURCES delta_test.cpp factory_test.cpp shm_test.cpp tcp_test.cpp
  LINK test_threads reshard_tcp)
