# What find_package(reshard) reads.
include(CMakePackageConfigHelpers)

set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/reshard)
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/reshard-config.cmake.in reshard-config.cmake
  INSTALL_DESTINATION ${destination})
write_basic_package_version_file(reshard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/reshard-config.cmake ${PROJECT_BINARY_DIR}/reshard-config-version.cmake
  DESTINATION ${destination})
install(EXPORT reshard NAMESPACE reshard:: FILE reshard-targets.cmake DESTINATION ${destination})
