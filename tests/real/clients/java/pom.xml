<?xml version="1.0" encoding="UTF-8"?>
<!-- Only names the libraries, one set for each profile. `install` copies them and calls javac. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>bulkweir</groupId>
  <artifactId>test-clients</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.11.0</version>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- Connects with the Rest5 transport. -->
    <profile>
      <id>9</id>
      <dependencies>
        <dependency>
          <groupId>co.elastic.clients</groupId>
          <artifactId>elasticsearch-java</artifactId>
          <version>9.5.6</version>
        </dependency>
      </dependencies>
    </profile>
    <!-- Connects with the legacy transport. -->
    <profile>
      <id>8</id>
      <dependencies>
        <dependency>
          <groupId>co.elastic.clients</groupId>
          <artifactId>elasticsearch-java</artifactId>
          <version>8.19.25</version>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <id>checkstyle</id>
      <dependencies>
        <dependency>
          <groupId>com.puppycrawl.tools</groupId>
          <artifactId>checkstyle</artifactId>
          <version>14.4.0</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
